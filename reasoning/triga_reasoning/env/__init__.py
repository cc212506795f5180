"""Problems as an environment: prompts, tools and rewards."""
