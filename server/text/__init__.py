"""Between text and tokens: templates, tokenizing, detokenizing and stop strings."""
