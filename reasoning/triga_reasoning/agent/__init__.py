"""`env=agent`: a user's harness calls the policy over OpenAI's chat API, and its calls become an episode."""
