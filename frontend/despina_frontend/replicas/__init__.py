"""The Tritons behind this frontend: finding them, watching them, and choosing one."""
