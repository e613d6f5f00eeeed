"""Make and edit pictures and video with the pipelines of diffusers."""
