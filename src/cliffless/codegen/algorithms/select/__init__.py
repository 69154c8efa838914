"""CPU kernels that find the items of given ranks in each row. See `keys`."""
