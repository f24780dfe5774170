"""The error distribution that uncertainty codes encode, its lookup tables, and their fitting."""
