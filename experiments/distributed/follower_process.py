from .learner_supervisor import follow_by_hand as follow_by_hand
