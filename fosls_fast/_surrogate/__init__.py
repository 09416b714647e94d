"""`surrogate`: one model of u over ranges of parameters."""
