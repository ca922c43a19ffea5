"""`--trim-vocabulary`: keep only the tokens that the user's alphabets can spell."""
