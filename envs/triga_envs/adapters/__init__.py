"""Each simulator as a `Simulator`. Importing one loads neither the simulator nor a graphics library."""
