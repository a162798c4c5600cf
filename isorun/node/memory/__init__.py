"""Measuring an attempt's memory."""
