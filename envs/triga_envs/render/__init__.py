"""Choosing a device and a driver to render with, for OpenGL and Vulkan."""
