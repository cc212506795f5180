"""What the VLAs share that denoise a chunk of actions by flow matching."""
