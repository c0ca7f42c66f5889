"""Finds the fastest mix of int8 and float layers that stays within an accuracy limit."""
