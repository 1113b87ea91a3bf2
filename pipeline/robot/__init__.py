"""What robot_g2.py is made of. It runs on Python 3.10, which the robot's SDK is built for, and without torch."""
