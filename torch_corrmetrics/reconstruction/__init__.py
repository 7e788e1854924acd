"""Does an embedding recover a known angle or position?"""
