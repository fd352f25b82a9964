"""`--fast`: a faster implementation of upstream's losses."""
