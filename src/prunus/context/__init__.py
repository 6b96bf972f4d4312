"""The inputs and services that a method receives."""
