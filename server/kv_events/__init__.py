"""Tells routers what the prefix cache holds, in vLLM's format. Only `publisher` needs pyzmq."""
