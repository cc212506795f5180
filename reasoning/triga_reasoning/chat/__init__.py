"""A language model as its users call it: a request of OpenAI's chat API in, and its reply out."""
