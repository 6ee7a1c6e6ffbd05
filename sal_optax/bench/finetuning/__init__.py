"""Learning against forgetting when a pretrained checkpoint is fine-tuned."""
