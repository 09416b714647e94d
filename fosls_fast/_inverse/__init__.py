"""`fit`: parameters from measurements."""
