"""`slotserve bench`: a load generator for any OpenAI-compatible chat server."""
