"""`gpuload check`: test the installation and every route."""
