"""Hindsight experience replay."""
