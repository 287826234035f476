"""What all replay buffers share: storing steps, episode boundaries, n-step returns and sampling."""
