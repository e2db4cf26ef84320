"""Finds jobs that are slower than they should be, and says where their time goes."""
