"""What teachers and students are made of."""
