"""Admitting, handing off and finalizing runs."""
