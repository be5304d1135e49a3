from .paced_tables import tokens_table as tokens_table
