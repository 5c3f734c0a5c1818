"""MCAP files and ROS bags. A container gives messages, a decoder gives their fields, and the rest is common to all."""
