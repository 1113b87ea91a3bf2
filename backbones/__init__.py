"""What the paper borrows: the pretrained networks, and the layers that they share."""
