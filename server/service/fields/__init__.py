"""The fields of a generation request in OpenAI's names, with their types and limits. HTTP and Python share them."""
