"""The rules of `check`. Each file turns one kind of trouble into `Problem`s."""
