"""Build the code that both back ends compile: the loads and stores around the update of an element."""
