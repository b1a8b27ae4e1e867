"""From matrix products to the architectures that could have run them."""
