"""From records to rows of tokens, with marks on those that are trained."""
