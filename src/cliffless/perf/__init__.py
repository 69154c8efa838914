"""What a program is expected to take, and the choice between its forms."""
