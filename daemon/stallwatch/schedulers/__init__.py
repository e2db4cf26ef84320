"""What stallwatch asks of the systems that start jobs, and what it tells them."""
