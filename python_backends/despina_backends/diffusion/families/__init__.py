"""What differs between the families of diffusers pipelines."""
