"""Workers in this process or on Ray: starting them, calling them, and watching them."""
