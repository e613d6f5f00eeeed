"""Stable Diffusion's text encoders, UNet and VAE as graphs."""
