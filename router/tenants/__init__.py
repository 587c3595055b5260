"""Tenants: who a request is from, and what share of the router that gives it."""
