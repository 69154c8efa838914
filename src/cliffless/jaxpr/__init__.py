"""Walking, comparing and building jaxprs, and what passes know and report."""
