"""The node as a program: its folder, its enrolment and its connection."""
