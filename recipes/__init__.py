"""One script per task, with its model, loss and data in the folder beside it."""
