"""Stores reports, and shows them. Every view is made from the stored JSON, without torch."""
