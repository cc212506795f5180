"""A run's folder, and what is made from it: progress, trackers, the report and exports."""
