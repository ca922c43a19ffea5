"""The examples that models are checked and calibrated on: built in, or read from the data a user gives."""
