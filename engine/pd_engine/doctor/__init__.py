"""`pd-engine doctor`: checks the machine that it runs on, and says how to mend what it finds."""
