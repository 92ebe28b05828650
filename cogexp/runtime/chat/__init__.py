"""Chat templates: rendering them, finding out what they do, and amending them."""
