"""`env=remote`: robots call the policy while it trains, and their calls become its episodes."""
