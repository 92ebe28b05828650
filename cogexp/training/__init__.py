"""From tokens to a trained model. Start with loop.py."""
