"""`abreast check`: is a job the same run on other hardware, and after a resume?"""
