"""What every recipe needs, and nothing about any task. docs/common.md is the tour."""
