"""A Django project with two databases. `test_django.py` runs its scenarios."""
